"""The Kubernetes operator that turns an InferenceService into a fleet."""
