"""From a user's file to arrays that a network can take."""
