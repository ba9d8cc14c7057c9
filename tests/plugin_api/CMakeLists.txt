moer_add_test(kit SOURCES floats_test.cpp)
