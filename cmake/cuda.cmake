# Settles whether to build CUDA, with which nvcc and for which GPUs. Sets with_cuda and CMAKE_CUDA_ARCHITECTURES.

# The environment wins over a CMake option.
function(read_setting name default)
  if(NOT "$ENV{${name}}" STREQUAL "")
    set(${name} "$ENV{${name}}")
  elseif(NOT DEFINED ${name})
    set(${name} "${default}")
  endif()
  string(TOUPPER "${${name}}" value)
  set(${name} "${value}" PARENT_SCOPE)
endfunction()

read_setting(MIXPREC_CUDA AUTO)
if(NOT MIXPREC_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "MIXPREC_CUDA is '${MIXPREC_CUDA}'; set it to AUTO, ON or OFF")
endif()
read_setting(MIXPREC_CUDA_ARCH "80,89,90")
string(REGEX REPLACE "SM_|[.A]" "" architectures "${MIXPREC_CUDA_ARCH}")
if(NOT architectures MATCHES "^(80|89|90)([,; ]+(80|89|90))*$")
  message(FATAL_ERROR "MIXPREC_CUDA_ARCH is '${MIXPREC_CUDA_ARCH}'; set it to 80 for Ampere, 90 for Hopper, 89 for Ada "
                      "and Blackwell, or several with commas between")
endif()

set(with_cuda OFF)
if(MIXPREC_CUDA STREQUAL "OFF")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # The wheel that backend/mixprec_backend.py asks for where these places have none.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution; print(distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda ${wheel} PATH_SUFFIXES bin NO_CACHE)
  if(NOT nvcc AND MIXPREC_CUDA STREQUAL "ON")
    message(FATAL_ERROR "MIXPREC_CUDA is ON but nvcc was not found; put it on PATH or set CUDA_HOME")
  elseif(NOT nvcc)
    message(WARNING "nvcc was not found, so this build of mixprec runs on the CPU only")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
endif()
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")  # It looks in lib64, and its wheels have lib.
  string(APPEND CMAKE_CUDA_FLAGS " -L${CMAKE_MATCH_1}/lib")
  link_directories("${CMAKE_MATCH_1}/lib")
endif()

# Each entry embeds PTX beside its SASS. Later GPUs compile sm_89's.
string(REPLACE 90 90a architectures "${architectures}")
string(REGEX MATCHALL "[0-9a]+" CMAKE_CUDA_ARCHITECTURES "${architectures}")
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
set(with_cuda ON)
