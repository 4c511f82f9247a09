"""A tiny random copy of the model, to try shortcuts and layouts on before any weights load."""
