"""From a conversation to text in which each answer stands behind the prompt that generation would give it."""
