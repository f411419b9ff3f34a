"""The first page, for the person who signs. It is written from a card's evidence, and uses none of our terms."""
