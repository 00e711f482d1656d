"""Look inside a trained model, and draw what is found."""
