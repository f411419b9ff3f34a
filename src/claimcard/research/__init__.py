"""Research tools that are independent of the audit workflow."""
