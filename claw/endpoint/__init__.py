"""An OpenAI-compatible endpoint over the policy. It tells a desk about each call, and knows nothing of training."""
