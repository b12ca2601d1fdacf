"""DSpark: DFlash with a bias from the previous token, and a head that predicts acceptance."""
