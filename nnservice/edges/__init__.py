"""Each edge turns one protocol's bytes into calls on the InferenceService, and the answers back."""
