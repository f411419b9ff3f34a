"""Getting a model: from the Hub, a folder or a function, in the precision that was asked for."""
