"""`evaluate --baseline`: whether a model is better than another, and where."""
