"""Builds the model on the meta device, fills it, and runs it on a microbatch."""

import logging

# PEFT imports bitsandbytes, which warns on every rank about CPU inference kernels that llmft does not use.
logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
