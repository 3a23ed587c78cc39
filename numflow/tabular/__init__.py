"""From a user's table to a trained model and its predictions."""
