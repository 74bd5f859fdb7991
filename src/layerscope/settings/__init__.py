"""The sections of a config that the library reads too. They import no numerical package."""
