"""Result files of TTK, the operator test kit."""
