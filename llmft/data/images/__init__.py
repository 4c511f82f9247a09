"""Images in data: from a row's cell to a file, from the file to pixels, and from the pixels to the model's tokens."""
