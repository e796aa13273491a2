"""One model over many data sets, on any number of devices."""
