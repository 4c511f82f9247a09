"""The values that packages hand to each other, and the base class of a recipe's sections."""
