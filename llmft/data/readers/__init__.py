"""Turns files, folders and data sets into rows. `finding.py` chooses the files, and `formats.py` reads each."""
