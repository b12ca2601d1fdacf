"""Hidden states on disk, and the packs that training makes of them."""
