"""Table readers, one for each file format. `dispatch.py` selects the reader."""
