"""Where episodes come from: environments (`play`), a `chat`, agent `programs` or `demonstrations`."""
