"""The screen: propose suspects on one part of the data, and confirm them on another."""
