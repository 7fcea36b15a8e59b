"""From prompts to rewarded episodes: sources, rewards and the inference engines behind them."""
