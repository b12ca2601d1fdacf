"""Hidden states: their files, the sources that training reads, and the packs that it makes."""
