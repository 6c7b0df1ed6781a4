"""Trajectories in, gradients out. It knows no engine and no reward."""
