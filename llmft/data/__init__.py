"""From the files of a user to the microbatches of a rank."""
