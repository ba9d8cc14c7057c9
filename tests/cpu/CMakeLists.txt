# neon/ is a project of its own, for a cross compiler.
add_subdirectory(select)
