"""From evidence to a verdict, a rung, an action and sentences. These are pure functions of what a card holds."""
