"""Function approximators that several learners share."""
