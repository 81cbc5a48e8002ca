"""Sweeps. Whichever launcher Hydra uses, each job is an ordinary run, in a process and a folder of its own."""
