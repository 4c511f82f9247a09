"""Turns files, folders and data sets into rows. `file_search.py` chooses the files, and `formats.py` reads each."""
