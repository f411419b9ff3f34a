"""Table readers, one for each file format. `dispatch.py` chooses among them."""
