"""The screen: propose suspect features on one split of the data, and confirm them on the other."""
