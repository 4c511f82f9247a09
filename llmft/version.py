"""The one place that states the version, so that a checkout that is not installed knows it too."""

VERSION = "0.2.0"
