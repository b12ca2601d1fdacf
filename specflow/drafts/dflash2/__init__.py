"""DFlash2: DFlash with convolutions along the block, and a selector among its best guesses."""
