"""Any learner, driven one step or one episode at a time from ordinary Python."""
