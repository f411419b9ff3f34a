"""The audit: gather evidence, decide, and write the card. Start reading at `procedure`."""
