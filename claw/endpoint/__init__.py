"""An OpenAI-compatible endpoint over the policy. It tells a source about each call, and knows nothing of training."""
