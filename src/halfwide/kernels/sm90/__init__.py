"""Gluon device code for Hopper: the TMA and WGMMA main loop, and the TMA epilogue."""
