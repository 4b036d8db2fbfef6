"""From a trained model and a slide to a diagnosis."""
