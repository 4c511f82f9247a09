"""The model's own answers as training data: sampling them turn by turn, running their tools, and rewarding them."""
