"""The autoencoder whose codes make up the feature polymers."""
