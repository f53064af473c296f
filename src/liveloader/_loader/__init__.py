"""The public class: options and delegation."""
