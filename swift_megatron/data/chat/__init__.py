"""From a conversation to text in which each completion stands behind the prompt that generation would give it."""
