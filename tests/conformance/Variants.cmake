# Backends that differ from the template or from cpu_generic by one edit, in build/tests/variants.
set(template ${PROJECT_SOURCE_DIR}/plugin_api/template)

# moer_add_variant(NAME FILE OLD NEW) builds the template with OLD replaced by NEW in FILE.
function(moer_add_variant name file old new)
  file(READ ${template}/${file} text)
  string(FIND "${text}" "${old}" found)
  if(found EQUAL -1)
    message(FATAL_ERROR "the ${name} variant edits text that ${file} no longer has: ${old}")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  set(edited ${CMAKE_CURRENT_BINARY_DIR}/${name}/${file})
  file(CONFIGURE OUTPUT ${edited} CONTENT "${text}" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${template}/${file})

  set(sources ${template}/backend.c ${template}/route.c)
  list(REMOVE_ITEM sources ${template}/${file})
  moer_add_plugin_library(variant_${name} ${name} ${PROJECT_BINARY_DIR}/tests/variants
                          ${sources} ${edited})
  target_include_directories(variant_${name} PRIVATE ${template})
  target_compile_definitions(variant_${name} PRIVATE BACKEND_NAME="${name}")
  target_compile_options(variant_${name} PRIVATE -O0)
  target_link_libraries(variant_${name} PRIVATE m)
  set_target_properties(variant_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(moer_variants variant_${name})
endfunction()

add_custom_target(moer_variants)

moer_add_variant(bias_in_weights route.c ": s->scores[id];"
  ": s->scores[id] + (args->correction_bias ? number(args->correction_bias, id, 0) : 0);")
moer_add_variant(ties_reversed route.c "values[i] > values[found]" "values[i] >= values[found]")
moer_add_variant(dropped_groups_zero route.c "s->keys[e] = OUT;" "s->keys[e] = 0;")
moer_add_variant(scale_twice route.c "*= routing->routed_scaling_factor;"
  "*= routing->routed_scaling_factor * routing->routed_scaling_factor;")
moer_add_variant(strides_ignored route.c "row * tensor->row_stride"
  "row * (tensor->rank == 2 ? tensor->shape[1] : 1)")
moer_add_variant(write_past_end route.c "  int32_t* const ids_out"
  "  ((float*)args->weights->data)[offset(args->weights, row, routing->top_k)] = 0;
  int32_t* const ids_out")
moer_add_variant(workspace_too_small route.c " + routing->num_expert_group);" ");")
moer_add_variant(bias_narrowed route.c "clean(number(bias, e, 0))"
  "clean(roundf(number(bias, e, 0) * 4096) / 4096)")

set(in_route "fenv_t callers_mode;")
moer_add_variant(crashes backend.c "${in_route}" "abort(); ${in_route}")
moer_add_variant(exits backend.c "${in_route}" "_Exit(0); ${in_route}")
moer_add_variant(hangs backend.c "${in_route}" "int pause(void); pause(); ${in_route}")
moer_add_variant(wears_out backend.c "${in_route}"
  "${in_route} static int calls;
  if (__atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED) == 150) abort();")
moer_add_variant(fails_late backend.c "${in_route}"
  "${in_route}
  if (args.forced_ids) return fail(error, MOER_UNSUPPORTED, \"no replay\", \"\");")

moer_add_variant(takes_any_use backend.c "(known.uses & ~SERVES) != 0" "0")
moer_add_variant(takes_any_option backend.c "device.num_options == 0" "1")
moer_add_variant(takes_any_field backend.c "[i] != 0) return 0;" "[i] != 0) break;")

set(refusal "routing.num_fused_shared_experts != 0")
moer_add_variant(refuses_all backend.c "${refusal}" "1")
moer_add_variant(one_model backend.c "${refusal}" "${refusal} || routing.num_experts != 256")

foreach(fault hides_setting inexact_gate plan_ignores_map inexact_permute inexact_combine
              unshareable short_route short_combine takes_any_stream takes_vendors_streams)
  moer_add_plugin_library(variant_${fault} ${fault} ${PROJECT_BINARY_DIR}/tests/variants
                          spoilt_plugin.c)
  target_compile_definitions(variant_${fault} PRIVATE FAULT="${fault}"
    REAL_PLUGIN="${MOER_PLUGIN_DIR}/libmoe_router_cpu_generic.so")
  target_link_libraries(variant_${fault} PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(moer_variants variant_${fault})
endforeach()

# Plain experts on the kit, which are right unless an option names a fault.
moer_add_plugin_library(variant_plain_experts plain_experts ${PROJECT_BINARY_DIR}/tests/variants
                        plain_experts.cpp)
target_link_libraries(variant_plain_experts PRIVATE moer_harness)
target_compile_options(variant_plain_experts PRIVATE -O1)
add_dependencies(moer_variants variant_plain_experts)

moer_add_plugin_library(variant_acme acme ${PROJECT_BINARY_DIR}/tests/variants
                        ${PROJECT_SOURCE_DIR}/plugin_api/device_template/backend.cpp)
add_dependencies(moer_variants variant_acme)
