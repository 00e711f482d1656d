"""A nanoGPT-style pretraining repo with Contextual Position Encoding. This folder is the package `nanocope`."""
