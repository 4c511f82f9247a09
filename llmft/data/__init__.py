"""From the files of a user to tokenised examples, and the order in which they are trained on."""
