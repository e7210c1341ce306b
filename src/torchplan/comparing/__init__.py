"""Times a model beside other runtimes, for `torchplan compare` and for the project's benchmarks."""
