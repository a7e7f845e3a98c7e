"""The benchmarks behind `fanwall bench`, and the simulator behind `fanwall simulate`."""
