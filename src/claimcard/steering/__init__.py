"""Adding a direction while a language model generates."""
