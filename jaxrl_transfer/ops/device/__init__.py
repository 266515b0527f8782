"""Layouts, loops, random draws and linear algebra, in the form that suits each device."""
