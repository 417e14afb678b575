"""The benchmark suite. It is installed as `mixprec._bench`, and `mixprec bench` is the way to run it."""
