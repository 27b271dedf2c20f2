"""`logmem.connect`: a back end that sends each of a handle's steps to `logmem serve`."""
